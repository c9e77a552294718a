# ./spark-submit.sh jobs/prepare.py --config conf/glue/qqp.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
column: [question1, question2]
label: label
label_names: [not_duplicate, duplicate]
metric: f1

prepare:
  input: nyu-mll/glue
  subset: qqp
  output: ./glue/qqp
train:
  model: distilbert/distilbert-base-uncased
  input: ./glue/qqp/train
  validation: ./glue/qqp/validation
  max_length: 128
  register: qqp
  promote: champion
evaluate:
  model: models:/qqp@champion
  input: ./glue/qqp/validation
