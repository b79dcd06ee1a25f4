# A model function of your own. Run it from the project's root, on CSV files of click,user,item:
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
  name: configs/two_tower.py:net
  width: 16
  negatives: 4
train:
  epochs: 3
  batch_size: 256
eval:
  group_by: user
