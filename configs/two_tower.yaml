# A retrieval model, for CSV files of click,user,item. docs/ranking.md has more:
#   slotrain train configs/two_tower.yaml data.train=CLICKS.csv
# It learns from the clicked rows alone, so its scores rank items but are not click rates.
output: runs/two_tower
seed: 1
data:
  format: csv
  train: data/clicks.csv
  valid: 0.1
  slots:
    - {name: click, kind: label}
    - {name: user, kind: sparse}
    - {name: item, kind: sparse}
model:
  name: two_tower
  user: [user]
  item: [item]  # the first of these identifies the item
train:
  epochs: 3
  batch_size: 256  # the other rows of a step are a row's negatives
eval:
  group_by: user
  at_k: [10, 50]
