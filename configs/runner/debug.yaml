# A run of seconds that still validates, saves and exports.
num_processes: 1
num_workers: 0
train_batch_size: 4
eval_batch_size: 4
gradient_accumulation_steps: 1
max_train_steps: 6
num_train_epochs: null
lr_warmup_steps: 2
checkpointing_steps: 3
validation_steps: 6
max_eval_batches: 2
