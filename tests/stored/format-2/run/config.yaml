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
  user: {type: id}
  item: {type: id}
  seen: {type: history, table: item, max_length: 2}
  tags: {type: ids, weights: tag_weights, padding: '0'}
  device: {type: id, encoding: hash, rows: 11}
  hour: {type: id, encoding: direct, rows: 24}
  price: {type: number, buckets: 4}
  picture: {type: vector, size: 3}
  pixel: {type: number, column: picture, element: 1}
  pair: {type: cross, encoding: hash, rows: 13, of: [user, price]}
  leaves: {type: trees, of: [item, price], trees: 2, leaves: 2}
model:
  name: deepfm
  width: 3
  hidden: [4]
  batch_norm: true
  dropout: 0.0
  linear_start: 0.84
  fm_scale: 1.0
negatives:
  keep: 1.0
  already_kept: 1.0
tables:
  backend: auto
  optimizer: rowwise_adagrad
  lr: 0.2
  regularisation: 0.28
  dtype: fp32
  placement: {}
  host_memory: []
  exchange: fp32
train:
  batch_size: 16
  epochs: 1
  seed: 0
  objective: binary
  lr: 0.01
  warmup: 0.02
  decay: 0.5
  micro_batches: 1
  monitor: auc
  precision: fp32
checkpoint:
  every_minutes: 10.0
out: /proc/self/cwd/run
# A key that still has the value listed here was not set by you, and a new run chooses it afresh.
chosen:
  data: {valid: [], test: [], items: [], label: label, top_k: 10, ignore: [], crosses: [], max_vocabulary: 2000000}
  model: {batch_norm: true, dropout: 0.0, linear_start: 0.84, fm_scale: 1.0}
  negatives: {keep: 1.0, already_kept: 1.0}
  tables: {backend: auto, optimizer: rowwise_adagrad, regularisation: 0.28, dtype: fp32, placement: {}, host_memory: [], exchange: fp32}
  train: {seed: 0, objective: binary, warmup: 0.02, decay: 0.5, micro_batches: 1, monitor: auc}
  checkpoint: {every_minutes: 10.0}
