# ./spark-submit.sh jobs/prepare.py --config conf/glue/sst2.yaml; then the same with train.py and evaluate.py
column: sentence
label: label
label_names: [negative, positive]
metric: accuracy

prepare:
  input: nyu-mll/glue
  subset: sst2
  output: ./glue/sst2
train:
  model: distilbert/distilbert-base-uncased
  input: ./glue/sst2/train
  validation: ./glue/sst2/validation
  max_length: 128
  register: sst2
  promote: champion
evaluate:
  model: models:/sst2@champion
  input: ./glue/sst2/validation
