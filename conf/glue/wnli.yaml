# ./spark-submit.sh jobs/prepare.py --config conf/glue/wnli.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
column: [sentence1, sentence2]
label: label
label_names: [not_entailment, entailment]
metric: accuracy

prepare:
  input: nyu-mll/glue
  subset: wnli
  output: ./glue/wnli
train:
  model: distilbert/distilbert-base-uncased
  input: ./glue/wnli/train
  validation: ./glue/wnli/validation
  max_length: 128
  register: wnli
  promote: champion
evaluate:
  model: models:/wnli@champion
  input: ./glue/wnli/validation
