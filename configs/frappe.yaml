# DeepFM on Frappe (Baltrunas et al. 2015), in the split of the BARS benchmark: Frappe_x1, which
# https://github.com/reczoo/Datasets links to. Its terms allow research use only. Name its files:
#   slotrain train configs/frappe.yaml data.train=DIR/train.csv data.valid=DIR/valid.csv
#   slotrain eval runs/frappe DIR/test.csv
output: runs/frappe
seed: 1
data:
  format: csv
  train: data/frappe/train.csv
  valid: data/frappe/valid.csv
  slots:
    - {name: label, kind: label}
    - {name: user, kind: sparse}
    - {name: item, kind: sparse}
    - {name: daytime, kind: sparse}
    - {name: weekday, kind: sparse}
    - {name: isweekend, kind: sparse}
    - {name: homework, kind: sparse}
    - {name: cost, kind: sparse}
    - {name: weather, kind: sparse}
    - {name: country, kind: sparse}
    - {name: city, kind: sparse}
model:
  name: deepfm
  embedding_dim: 32
  hidden: [256, 256, 256]
  batch_norm: true
  dropout: 0.3
train:
  epochs: 20
  batch_size: 4096
  workers: 1  # batch normalisation sees one worker's rows
  optimizer: {name: adam, lr: 0.003}
  sparse_optimizer: {name: adam, lr: 0.002, l2: 0.05}
  schedule: {decay: cosine, decay_steps: 1000, final_scale: 0.01}
tables:
  init_range: 0.0002
