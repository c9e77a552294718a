# ./spark-submit.sh jobs/prepare.py --config conf/glue/qnli.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
column: [question, sentence]
label: label
label_names: [entailment, not_entailment]
metric: accuracy

prepare:
  input: nyu-mll/glue
  subset: qnli
  output: ./glue/qnli
train:
  model: distilbert/distilbert-base-uncased
  input: ./glue/qnli/train
  validation: ./glue/qnli/validation
  max_length: 128
  register: qnli
  promote: champion
evaluate:
  model: models:/qnli@champion
  input: ./glue/qnli/validation
