# ./spark-submit.sh jobs/prepare.py --config conf/glue/mrpc.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
column: [sentence1, sentence2]
label: label
label_names: [not_equivalent, equivalent]
metric: f1

prepare:
  input: nyu-mll/glue
  subset: mrpc
  output: ./glue/mrpc
train:
  model: distilbert/distilbert-base-uncased
  input: ./glue/mrpc/train
  validation: ./glue/mrpc/validation
  max_length: 128
  register: mrpc
  promote: champion
evaluate:
  model: models:/mrpc@champion
  input: ./glue/mrpc/validation
