# The job of local.yaml on Ray actors and gRPC servers. In sync mode it gives the same model.
# Make the data with: slotrain synth runs/clicks-demo
output: runs/cluster
seed: 1
data:
  format: multislot
  train: runs/clicks-demo/train
  valid: runs/clicks-demo/valid
  slots:
    - {name: label, kind: label}
    - {name: dense, kind: dense, shape: 13}
    - {name: "C{1..26}", kind: sparse}
model:
  name: dnn
  embedding_dim: 8
  hidden: [128, 64]
train:
  batch_size: 512
  optimizer: {name: adam, lr: 0.001}
  sparse_optimizer: {name: rowwise_adagrad, lr: 0.05}
  mode: sync
  workers: 2
cluster:
  servers: 2
  readers: 2
  # With no address, and no RAY_ADDRESS, a private Ray starts on loopback and ends with the job.
  address: null
