data:
  train: [/proc/self/cwd/train.parquet]
  valid: []
  test: []
  items: []
  label: label
  top_k: 10
  ignore: []
  crosses: []
  max_vocabulary: 2000000
features:
  user: {type: id, encoding: zero_collision, rows: 8}
  item: {type: id}
  page: {type: id, encoding: direct, rows: 1}
  line: {type: id, encoding: direct, rows: 400}
model:
  name: deepfm
  width: 3
  hidden: [4]
  batch_norm: true
  dropout: 0.0
negatives:
  keep: 1.0
  already_kept: 1.0
tables:
  backend: auto
  optimizer: rowwise_adagrad
  lr: 0.1
  regularisation: 0.0047
  dtype: fp32
  placement: {}
  host_memory: []
  exchange: fp32
train:
  batch_size: 32
  epochs: 1
  seed: 0
  objective: binary
  lr: 0.05
  warmup: 0.02
  decay: 0.5
  monitor: auc
  precision: fp32
checkpoint:
  every_steps: 4
  every_minutes: 10.0
out: /proc/self/cwd/run
