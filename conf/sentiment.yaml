# ./spark-submit.sh jobs/infer.py --config conf/sentiment.yaml --input ./reviews --output ./reviews_scored
model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
column: text
output_column: sentiment
precision: fast
