# ./spark-submit.sh jobs/prepare.py --config conf/tasks/dialogsum.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
task: summarization
column: dialogue
label: summary
metric: rougeL

prepare:
  stratify: false
  input: knkarthick/dialogsum
  output: ./dialogsum
train:
  model: facebook/bart-base
  input: ./dialogsum/train
  validation: ./dialogsum/validation
  epochs: 1
  batch_size: 8
  learning_rate: 1e-4
  generation: {max_new_tokens: 80, num_beams: 1}
  register: dialogsum
  promote: champion
evaluate:
  model: models:/dialogsum@champion
  input: ./dialogsum/test
