# ./spark-submit.sh jobs/prepare.py --config conf/tasks/iwslt15_en_vi.yaml --input FOLDER
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
# FOLDER has train, validation and test files, with a struct `translation` of `en` and `vi`.
# T5's vocabulary lacks most of Vietnamese's letters. For a useful model, start from google/mt5-small.
task: translation
column: translation.en
label: translation.vi
metric: bleu

prepare:
  stratify: false
  output: ./iwslt15_en_vi
train:
  model: google-t5/t5-small
  input: ./iwslt15_en_vi/train
  validation: ./iwslt15_en_vi/validation
  prefix: "translate English to Vietnamese: "
  epochs: 1
  learning_rate: 1e-3
  generation: {max_new_tokens: 128}
  register: iwslt15_en_vi
  promote: champion
evaluate:
  model: models:/iwslt15_en_vi@champion
  input: ./iwslt15_en_vi/test
