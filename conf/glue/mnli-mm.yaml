# ./spark-submit.sh jobs/prepare.py --config conf/glue/mnli-mm.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
column: [premise, hypothesis]
label: label
label_names: [entailment, neutral, contradiction]
metric: accuracy

prepare:
  input: nyu-mll/glue
  subset: mnli
  output: ./glue/mnli
train:
  model: distilbert/distilbert-base-uncased
  input: ./glue/mnli/train
  validation: ./glue/mnli/validation_mismatched
  max_length: 128
  register: mnli-mm
  promote: champion
evaluate:
  model: models:/mnli-mm@champion
  input: ./glue/mnli/validation_mismatched
