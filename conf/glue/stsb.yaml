# ./spark-submit.sh jobs/prepare.py --config conf/glue/stsb.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
column: [sentence1, sentence2]
label: label
problem: regression
metric: pearson

prepare:
  input: nyu-mll/glue
  subset: stsb
  output: ./glue/stsb
train:
  model: distilbert/distilbert-base-uncased
  input: ./glue/stsb/train
  validation: ./glue/stsb/validation
  max_length: 128
  register: stsb
  promote: champion
evaluate:
  model: models:/stsb@champion
  input: ./glue/stsb/validation
