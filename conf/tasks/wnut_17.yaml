# ./spark-submit.sh jobs/prepare.py --config conf/tasks/wnut_17.yaml --input FOLDER
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
# FOLDER has train, validation and test files: the words in `tokens`, and a tag for each in `ner_tags`.
task: token-classification
label: ner_tags

prepare:
  output: ./wnut_17
train:
  model: distilbert/distilbert-base-uncased
  input: ./wnut_17/train
  validation: ./wnut_17/validation
  column: tokens
  learning_rate: 5e-5
  register: wnut_17
  promote: champion
evaluate:
  model: models:/wnut_17@champion
  input: ./wnut_17/test
