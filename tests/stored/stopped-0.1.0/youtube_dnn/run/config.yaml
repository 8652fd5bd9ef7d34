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
  item: {type: id, encoding: vocabulary, min_count: 1}
  seen: {type: history, table: item, max_length: 3}
  user: {type: id}
  page: {type: id, encoding: direct, rows: 2}
  line: {type: id, encoding: direct, rows: 520}
model:
  name: youtube_dnn
  width: 3
  hidden: [4]
  batch_norm: true
  dropout: 0.3
  item: item
  top: [10, 50]
  negatives: 6
  power: 0.75
  temperature: 0.1
  leave_out_history: true
negatives:
  keep: 1.0
  already_kept: 1.0
tables:
  backend: auto
  optimizer: rowwise_adagrad
  lr: 0.1
  regularisation: 0.0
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
  monitor: ndcg@10
  precision: fp32
checkpoint:
  every_steps: 4
  every_minutes: 10.0
out: /proc/self/cwd/run
