commands:
  ? ''
  : arguments: []
    flags: {--install-completion: switch, --show-completion: switch, --verbose: switch, --version: switch, -v: switch}
  compile:
    arguments:
    - [config, true]
    - [out, true]
    flags: {--verbose: switch, -v: switch}
  convert:
    arguments:
    - [kind, true]
    - [source, true]
    - [destination, true]
    flags: {--downscale: value, --dry-run: switch, --folds: value, --group-column: value, --id-column: value, --label-column: value,
      --labels: value, --max-rejected: value, --max-tokens: value, --negatives-per-positive: value, --neighbors: value, --overlap: value,
      --overwrite: switch, --refresh: switch, --region: value, --seed: value, --shard-mb: value, --size: value, --text-column: value,
      --tile: value, --tiles: value, --tokenizer: value, --validation: value, --verbose: switch, --workers: value, -v: switch}
  demo:
    arguments:
    - [kind, false]
    flags: {--out: value, --verbose: switch, -v: switch}
  doctor:
    arguments:
    - [config, false]
    flags: {--verbose: switch, -v: switch}
  init:
    arguments:
    - [source, true]
    flags: {--out: value, --overwrite: switch, --verbose: switch, -v: switch}
  inspect:
    arguments:
    - [dataset, true]
    flags: {--html: value, --id: value, --json: switch, --verbose: switch, -v: switch}
  predict:
    arguments:
    - [model_dir, true]
    - [dataset, true]
    - [out, true]
    flags: {--accelerator: value, --backend: value, --batch-size: value, --flips: switch, --import-module: value, --kind: value,
      --no-xla: switch, --precision: value, --replicas: value, --shared-disk: switch, --split: value, --tpu: value, --verbose: switch,
      --xla: switch, -v: switch}
  run:
    arguments:
    - [config, true]
    flags: {--containers: switch, --image: value, --verbose: switch, -v: switch}
  score:
    arguments:
    - [kind, true]
    - [truth, true]
    - [submission, true]
    flags: {--partial: switch, --verbose: switch, -v: switch}
  submit:
    arguments:
    - [config, true]
    flags: {--dry-run: switch, --verbose: switch, --wait: switch, -v: switch}
  train:
    arguments:
    - [dataset, true]
    - [model_dir, true]
    flags: {--accelerator: value, --augment: switch, --backend: value, --balance: switch, --batch-size: value, --checkpoint-seconds: value,
      --dropout: value, --epochs: value, --fold: value, --freeze: switch, --import-module: value, --keep: value, --learning-rate: value,
      --loop: value, --model: value, --no-augment: switch, --no-balance: switch, --no-xla: switch, --overwrite: switch, --patience: value,
      --precision: value, --profile: switch, --profile-steps: value, --refresh: switch, --replicas: value, --schedule: value,
      --seed: value, --shared-disk: switch, --size: value, --steps-per-execution: value, --tpu: value, --verbose: switch,
      --weights: value, --window: value, --xla: switch, -v: switch}
  train-exams:
    arguments:
    - [dataset, true]
    - [model_dir, true]
    flags: {--accelerator: value, --backend: value, --batch-size: value, --epochs: value, --import-module: value, --learning-rate: value,
      --length: value, --no-xla: switch, --precision: value, --replicas: value, --seed: value, --shared-disk: switch, --tpu: value,
      --verbose: switch, --xla: switch, -v: switch}
  verify:
    arguments:
    - [dataset, true]
    flags: {--verbose: switch, -v: switch}
config:
  cloud: {accelerator: '''cpu''', api_endpoint: None, dataflow_above_gb: '20.0', dataflow_image: None, disk_gb: '200', gpu_image: None,
    image: None, labels: '{}', project: None, region: None, service_account: None, spot: 'False', tpu_image: None}
  convert: {beam_options: (), downscale: '1', dry_run: 'False', folds: None, group_column: None, id_column: None, label_column: None,
    labels: None, max_rejected: '0.05', max_tokens: '256', negatives_per_positive: None, neighbors: '0', overlap: '0', overwrite: 'False',
    refresh: 'False', region: None, seed: '0', shard_mb: '100.0', size: None, text_column: None, tile: '512', tiles: '''tissue''',
    tokenizer: None, validation: '0.2', workers: None}
  exams: {accelerator: '''auto''', backend: None, batch_size: None, epochs: '15', import_module: None, learning_rate: '0.003',
    length: '192', precision: '''auto''', replicas: None, seed: '0', shared_disk: 'False', tpu: None, xla: None}
  predict: {accelerator: '''auto''', backend: None, batch_size: None, flips: 'False', import_module: None, kind: None, precision: '''auto''',
    replicas: None, shared_disk: 'False', split: None, tpu: None, xla: None}
  train: {accelerator: '''auto''', augment: 'True', backend: None, balance: None, batch_size: None, checkpoint_seconds: '300.0',
    dropout: None, epochs: '10', fold: None, freeze: 'False', import_module: None, keep: None, learning_rate: None, loop: '''fit''',
    model: None, overwrite: 'False', patience: None, precision: '''auto''', profile: 'False', profile_steps: '''10-20''',
    refresh: 'False', replicas: None, schedule: None, seed: '0', shared_disk: 'False', size: None, steps_per_execution: '1',
    tpu: None, weights: None, window: None, xla: None}
names:
  Catalog:
    members: []
    parameters:
    - [items, POSITIONAL_OR_KEYWORD, <factory>]
    - [rejects, POSITIONAL_OR_KEYWORD, <factory>]
    - [classes, POSITIONAL_OR_KEYWORD, <factory>]
    - [facts, POSITIONAL_OR_KEYWORD, <factory>]
    - [attachments, POSITIONAL_OR_KEYWORD, <factory>]
  ConvertOptions:
    members: [beam_options, downscale, dry_run, folds, group_column, id_column, label_column, labels, max_rejected, max_tokens,
      negatives_per_positive, neighbors, overlap, overwrite, refresh, region, seed, shard_mb, size, text_column, tile, tiles,
      tokenizer, validation, workers]
    parameters:
    - [shard_mb, KEYWORD_ONLY, '100.0']
    - [validation, KEYWORD_ONLY, '0.2']
    - [folds, KEYWORD_ONLY, None]
    - [seed, KEYWORD_ONLY, '0']
    - [size, KEYWORD_ONLY, None]
    - [labels, KEYWORD_ONLY, None]
    - [label_column, KEYWORD_ONLY, None]
    - [id_column, KEYWORD_ONLY, None]
    - [group_column, KEYWORD_ONLY, None]
    - [text_column, KEYWORD_ONLY, None]
    - [tokenizer, KEYWORD_ONLY, None]
    - [max_tokens, KEYWORD_ONLY, '256']
    - [neighbors, KEYWORD_ONLY, '0']
    - [negatives_per_positive, KEYWORD_ONLY, None]
    - [tile, KEYWORD_ONLY, '512']
    - [overlap, KEYWORD_ONLY, '0']
    - [downscale, KEYWORD_ONLY, '1']
    - [tiles, KEYWORD_ONLY, '''tissue''']
    - [region, KEYWORD_ONLY, None]
    - [max_rejected, KEYWORD_ONLY, '0.05']
    - [workers, KEYWORD_ONLY, None]
    - [overwrite, KEYWORD_ONLY, 'False']
    - [refresh, KEYWORD_ONLY, 'False']
    - [dry_run, KEYWORD_ONLY, 'False']
    - [beam_options, KEYWORD_ONLY, ()]
  Estimate:
    members: []
    parameters:
    - [records, POSITIONAL_OR_KEYWORD, required]
    - [shards, POSITIONAL_OR_KEYWORD, required]
    - [bytes, POSITIONAL_OR_KEYWORD, required]
    - [seconds, POSITIONAL_OR_KEYWORD, required]
  FileInfo:
    members: [path, size, version]
    parameters:
    - [path, POSITIONAL_OR_KEYWORD, required]
    - [size, POSITIONAL_OR_KEYWORD, required]
    - [version, POSITIONAL_OR_KEYWORD, required]
  Item:
    members: [details, group, label, links, part, path, records, split, weight]
    parameters:
    - [path, POSITIONAL_OR_KEYWORD, required]
    - [group, POSITIONAL_OR_KEYWORD, required]
    - [label, POSITIONAL_OR_KEYWORD, None]
    - [split, POSITIONAL_OR_KEYWORD, None]
    - [part, POSITIONAL_OR_KEYWORD, '''''']
    - [weight, POSITIONAL_OR_KEYWORD, '1.0']
    - [records, POSITIONAL_OR_KEYWORD, '1']
    - [links, POSITIONAL_OR_KEYWORD, ()]
    - [details, POSITIONAL_OR_KEYWORD, <factory>]
  Manifest:
    members: [model_config, shards]
    parameters:
    - [format_version, KEYWORD_ONLY, required]
    - [kind, KEYWORD_ONLY, required]
    - [fingerprint, KEYWORD_ONLY, required]
    - [classes, KEYWORD_ONLY, required]
    - [options, KEYWORD_ONLY, required]
    - [inputs, KEYWORD_ONLY, required]
    - [facts, KEYWORD_ONLY, required]
    - [attachments, KEYWORD_ONLY, required]
    - [splits, KEYWORD_ONLY, required]
  ModelCard:
    members: [model_config]
    parameters:
    - [format_version, KEYWORD_ONLY, required]
    - [model, KEYWORD_ONLY, required]
    - [task, KEYWORD_ONLY, required]
    - [kind, KEYWORD_ONLY, required]
    - [classes, KEYWORD_ONLY, required]
    - [preprocessing, KEYWORD_ONLY, required]
    - [dataset_fingerprint, KEYWORD_ONLY, required]
    - [dataset_options, KEYWORD_ONLY, required]
    - [trained_on, KEYWORD_ONLY, required]
    - [validated_on, KEYWORD_ONLY, required]
    - [class_shares, KEYWORD_ONLY, required]
    - [exam_shares, KEYWORD_ONLY, required]
    - [options, KEYWORD_ONLY, required]
    - [steps, KEYWORD_ONLY, required]
    - [metrics, KEYWORD_ONLY, required]
    - [network_crc32c, KEYWORD_ONLY, required]
    - [versions, KEYWORD_ONLY, required]
  ModelSpec:
    members: [dropout, dropout_or, freeze, vocabulary, weights]
    parameters:
    - [name, POSITIONAL_OR_KEYWORD, required]
    - [task, POSITIONAL_OR_KEYWORD, required]
    - [input_shape, POSITIONAL_OR_KEYWORD, required]
    - [outputs, POSITIONAL_OR_KEYWORD, required]
    - [vocabulary, POSITIONAL_OR_KEYWORD, '0']
    - [dropout, POSITIONAL_OR_KEYWORD, None]
    - [weights, POSITIONAL_OR_KEYWORD, None]
    - [freeze, POSITIONAL_OR_KEYWORD, 'False']
  Probe:
    members: []
    parameters:
    - [function, POSITIONAL_OR_KEYWORD, required]
    - [files, POSITIONAL_OR_KEYWORD, required]
    - [files_per_task, POSITIONAL_OR_KEYWORD, None]
  Record:
    members: [columns, features, id, label, payload]
    parameters:
    - [id, POSITIONAL_OR_KEYWORD, required]
    - [features, POSITIONAL_OR_KEYWORD, required]
    - [columns, POSITIONAL_OR_KEYWORD, <factory>]
    - [label, POSITIONAL_OR_KEYWORD, None]
    - [payload, POSITIONAL_OR_KEYWORD, None]
  Reject:
    members: [of, path, reason, status]
    parameters:
    - [path, POSITIONAL_OR_KEYWORD, required]
    - [status, POSITIONAL_OR_KEYWORD, required]
    - [reason, POSITIONAL_OR_KEYWORD, required]
  RejectedInput:
    members: [RejectedInput, ScanshardError, Exception, BaseException, object]
    parameters: []
  ScanshardError:
    members: [ScanshardError, Exception, BaseException, object]
    parameters: []
  SkippedInput:
    members: [SkippedInput, ScanshardError, Exception, BaseException, object]
    parameters: []
  compile:
    members: []
    parameters:
    - [config, POSITIONAL_OR_KEYWORD, required]
    - [out, POSITIONAL_OR_KEYWORD, required]
  convert:
    members: []
    parameters:
    - [kind, POSITIONAL_OR_KEYWORD, required]
    - [source, POSITIONAL_OR_KEYWORD, required]
    - [destination, POSITIONAL_OR_KEYWORD, required]
    - [dry_run, KEYWORD_ONLY, 'False']
    - [beam_options, KEYWORD_ONLY, optional]
    - [downscale, KEYWORD_ONLY, optional]
    - [folds, KEYWORD_ONLY, optional]
    - [group_column, KEYWORD_ONLY, optional]
    - [id_column, KEYWORD_ONLY, optional]
    - [label_column, KEYWORD_ONLY, optional]
    - [labels, KEYWORD_ONLY, optional]
    - [max_rejected, KEYWORD_ONLY, optional]
    - [max_tokens, KEYWORD_ONLY, optional]
    - [negatives_per_positive, KEYWORD_ONLY, optional]
    - [neighbors, KEYWORD_ONLY, optional]
    - [overlap, KEYWORD_ONLY, optional]
    - [overwrite, KEYWORD_ONLY, optional]
    - [refresh, KEYWORD_ONLY, optional]
    - [region, KEYWORD_ONLY, optional]
    - [seed, KEYWORD_ONLY, optional]
    - [shard_mb, KEYWORD_ONLY, optional]
    - [size, KEYWORD_ONLY, optional]
    - [text_column, KEYWORD_ONLY, optional]
    - [tile, KEYWORD_ONLY, optional]
    - [tiles, KEYWORD_ONLY, optional]
    - [tokenizer, KEYWORD_ONLY, optional]
    - [validation, KEYWORD_ONLY, optional]
    - [workers, KEYWORD_ONLY, optional]
  demo:
    members: []
    parameters:
    - [kind, POSITIONAL_OR_KEYWORD, '''rsna''']
    - [out, POSITIONAL_OR_KEYWORD, '''scanshard-demo''']
  doctor:
    members: []
    parameters:
    - [config, POSITIONAL_OR_KEYWORD, None]
  image_record:
    members: []
    parameters:
    - [id, POSITIONAL_OR_KEYWORD, required]
    - [pixels, POSITIONAL_OR_KEYWORD, required]
    - [jpeg, POSITIONAL_OR_KEYWORD, None]
  init:
    members: []
    parameters:
    - [source, POSITIONAL_OR_KEYWORD, required]
    - [config, POSITIONAL_OR_KEYWORD, '''scanshard.yaml''']
    - [overwrite, KEYWORD_ONLY, 'False']
  inspect:
    members: []
    parameters:
    - [dataset, POSITIONAL_OR_KEYWORD, required]
    - [id, KEYWORD_ONLY, None]
    - [html, KEYWORD_ONLY, None]
  load:
    members: []
    parameters:
    - [dataset, POSITIONAL_OR_KEYWORD, required]
    - [split, POSITIONAL_OR_KEYWORD, '''train''']
    - [size, KEYWORD_ONLY, None]
    - [window, KEYWORD_ONLY, None]
    - [shuffle, KEYWORD_ONLY, 'False']
  predict:
    members: []
    parameters:
    - [model_dir, POSITIONAL_OR_KEYWORD, required]
    - [dataset, POSITIONAL_OR_KEYWORD, required]
    - [out, POSITIONAL_OR_KEYWORD, required]
    - [accelerator, KEYWORD_ONLY, optional]
    - [backend, KEYWORD_ONLY, optional]
    - [batch_size, KEYWORD_ONLY, optional]
    - [flips, KEYWORD_ONLY, optional]
    - [import_module, KEYWORD_ONLY, optional]
    - [kind, KEYWORD_ONLY, optional]
    - [precision, KEYWORD_ONLY, optional]
    - [replicas, KEYWORD_ONLY, optional]
    - [shared_disk, KEYWORD_ONLY, optional]
    - [split, KEYWORD_ONLY, optional]
    - [tpu, KEYWORD_ONLY, optional]
    - [xla, KEYWORD_ONLY, optional]
  run:
    members: []
    parameters:
    - [config, POSITIONAL_OR_KEYWORD, required]
    - [containers, KEYWORD_ONLY, 'False']
    - [image, KEYWORD_ONLY, None]
  score:
    members: []
    parameters:
    - [kind, POSITIONAL_OR_KEYWORD, required]
    - [truth, POSITIONAL_OR_KEYWORD, required]
    - [submission, POSITIONAL_OR_KEYWORD, required]
    - [partial, KEYWORD_ONLY, 'False']
  submit:
    members: []
    parameters:
    - [config, POSITIONAL_OR_KEYWORD, required]
    - [wait, KEYWORD_ONLY, 'False']
    - [dry_run, KEYWORD_ONLY, 'False']
  train:
    members: []
    parameters:
    - [dataset, POSITIONAL_OR_KEYWORD, required]
    - [model_dir, POSITIONAL_OR_KEYWORD, None]
    - [accelerator, KEYWORD_ONLY, optional]
    - [augment, KEYWORD_ONLY, optional]
    - [backend, KEYWORD_ONLY, optional]
    - [balance, KEYWORD_ONLY, optional]
    - [batch_size, KEYWORD_ONLY, optional]
    - [checkpoint_seconds, KEYWORD_ONLY, optional]
    - [dropout, KEYWORD_ONLY, optional]
    - [epochs, KEYWORD_ONLY, optional]
    - [fold, KEYWORD_ONLY, optional]
    - [freeze, KEYWORD_ONLY, optional]
    - [import_module, KEYWORD_ONLY, optional]
    - [keep, KEYWORD_ONLY, optional]
    - [learning_rate, KEYWORD_ONLY, optional]
    - [loop, KEYWORD_ONLY, optional]
    - [model, KEYWORD_ONLY, optional]
    - [overwrite, KEYWORD_ONLY, optional]
    - [patience, KEYWORD_ONLY, optional]
    - [precision, KEYWORD_ONLY, optional]
    - [profile, KEYWORD_ONLY, optional]
    - [profile_steps, KEYWORD_ONLY, optional]
    - [refresh, KEYWORD_ONLY, optional]
    - [replicas, KEYWORD_ONLY, optional]
    - [schedule, KEYWORD_ONLY, optional]
    - [seed, KEYWORD_ONLY, optional]
    - [shared_disk, KEYWORD_ONLY, optional]
    - [size, KEYWORD_ONLY, optional]
    - [steps_per_execution, KEYWORD_ONLY, optional]
    - [tpu, KEYWORD_ONLY, optional]
    - [weights, KEYWORD_ONLY, optional]
    - [window, KEYWORD_ONLY, optional]
    - [xla, KEYWORD_ONLY, optional]
  train_exams:
    members: []
    parameters:
    - [dataset, POSITIONAL_OR_KEYWORD, required]
    - [model_dir, POSITIONAL_OR_KEYWORD, required]
    - [accelerator, KEYWORD_ONLY, optional]
    - [backend, KEYWORD_ONLY, optional]
    - [batch_size, KEYWORD_ONLY, optional]
    - [epochs, KEYWORD_ONLY, optional]
    - [import_module, KEYWORD_ONLY, optional]
    - [learning_rate, KEYWORD_ONLY, optional]
    - [length, KEYWORD_ONLY, optional]
    - [precision, KEYWORD_ONLY, optional]
    - [replicas, KEYWORD_ONLY, optional]
    - [seed, KEYWORD_ONLY, optional]
    - [shared_disk, KEYWORD_ONLY, optional]
    - [tpu, KEYWORD_ONLY, optional]
    - [xla, KEYWORD_ONLY, optional]
  verify:
    members: []
    parameters:
    - [dataset, POSITIONAL_OR_KEYWORD, required]
