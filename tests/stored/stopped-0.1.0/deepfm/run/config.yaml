data:
  train: [/proc/self/cwd/train.parquet]
  valid: []
  test: []
  items: []
  label: label
  weight: weight
  top_k: 10
  ignore: []
  crosses: []
  max_vocabulary: 2000000
features:
  user: {type: id}
  item: {type: id}
  price: {type: number, buckets: 4}
  page: {type: id, encoding: direct, rows: 520}
  line: {type: id, encoding: direct, rows: 520}
model:
  name: deepfm
  width: 3
  hidden: [4]
  batch_norm: true
  dropout: 0.0
negatives:
  keep: 0.5
  already_kept: 1.0
tables:
  backend: auto
  optimizer: rowwise_adagrad
  lr: 0.02
  regularisation: 0.05
  dtype: fp32
  placement: {}
  host_memory: []
  exchange: fp32
train:
  batch_size: 8192
  epochs: 1
  seed: 0
  objective: binary
  lr: 0.01
  warmup: 0.02
  decay: 0.5
  monitor: auc
  precision: fp32
checkpoint:
  every_steps: 9
  every_minutes: 10.0
out: /proc/self/cwd/run
