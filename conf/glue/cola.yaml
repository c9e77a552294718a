# ./spark-submit.sh jobs/prepare.py --config conf/glue/cola.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
column: sentence
label: label
label_names: [unacceptable, acceptable]
metric: matthews

prepare:
  input: nyu-mll/glue
  subset: cola
  output: ./glue/cola
train:
  model: distilbert/distilbert-base-uncased
  input: ./glue/cola/train
  validation: ./glue/cola/validation
  max_length: 128
  register: cola
  promote: champion
evaluate:
  model: models:/cola@champion
  input: ./glue/cola/validation
