# ./spark-submit.sh jobs/prepare.py --config conf/glue/sst2.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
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
