# ./spark-submit.sh jobs/prepare.py --config conf/tasks/squad.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
task: question-answering
column: [question, context]
label: answers

prepare:
  input: rajpurkar/squad
  column: context
  output: ./squad
train:
  model: distilbert/distilbert-base-uncased
  input: ./squad/train
  validation: ./squad/validation
  epochs: 2
  learning_rate: 5e-5
  register: squad
  promote: champion
evaluate:
  model: models:/squad@champion
  input: ./squad/validation
