# ./spark-submit.sh jobs/prepare.py --config conf/glue/rte.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
column: [sentence1, sentence2]
label: label
label_names: [entailment, not_entailment]
metric: accuracy

prepare:
  input: nyu-mll/glue
  subset: rte
  output: ./glue/rte
train:
  model: distilbert/distilbert-base-uncased
  input: ./glue/rte/train
  validation: ./glue/rte/validation
  max_length: 128
  register: rte
  promote: champion
evaluate:
  model: models:/rte@champion
  input: ./glue/rte/validation
