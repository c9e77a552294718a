# ./spark-submit.sh jobs/prepare.py --config conf/tasks/wikitext2.yaml
# Then run jobs/train.py and jobs/evaluate.py with the same --config.
task: text-generation
metric: perplexity

prepare:
  stratify: false
  input: Salesforce/wikitext
  subset: wikitext-2-v1
  output: ./wikitext2
train:
  model: openai-community/gpt2
  input: ./wikitext2/train
  validation: ./wikitext2/validation
  epochs: 1
  batch_size: 8
  learning_rate: 1e-4
  register: wikitext2
  promote: champion
evaluate:
  model: models:/wikitext2@champion
  input: ./wikitext2/validation
