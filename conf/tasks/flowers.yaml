# ./spark-submit.sh jobs/prepare.py --config conf/tasks/flowers.yaml --input FOLDER
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
# FOLDER has train and validation files: each photograph's bytes in `image`, and its class in `label`.
task: image-classification
column: image
metric: accuracy

prepare:
  output: ./flowers
train:
  model: google/vit-base-patch16-224
  input: ./flowers/train
  validation: ./flowers/validation
  epochs: 2
  learning_rate: 1e-4
  register: flowers
  promote: champion
evaluate:
  model: models:/flowers@champion
  input: ./flowers/validation
