# DCN-V2 on the log of Criteo's Display Advertising Challenge, which you can get under Criteo's
# terms from https://ailab.criteo.com/ressources/. It is tuned on a sample of 110,000 rows.
#   slotrain train configs/criteo.yaml data.train=DIR/train.txt
# The last tenth of the rows validates, unless data.valid names other files.
output: runs/criteo
seed: 1
data:
  format: criteo
  train: data/criteo/train.txt
  valid: 0.1
  slots:
    - {name: label, kind: label}
    - {name: "I{1..13}", kind: dense, transform: log1p}
    - {name: "C{1..26}", kind: sparse}
    # Each count once more, as the key of its bucket.
    - {name: "B{1..13}", kind: sparse, column: "I{1..13}", transform: bucketize, quantiles: 48}
model:
  name: dcn_v2
  embedding_dim: 16
  cross_layers: 1
  hidden: [128, 64]
train:
  epochs: 1
  batch_size: 512
  optimizer: {name: adam, lr: 0.002}
  sparse_optimizer: {name: adagrad, lr: 0.1, initial_accumulator: 1.0e-7}
  schedule: {decay: linear, decay_steps: 215}  # set this to your rows over batch_size
tables:
  init_range: 0.001
