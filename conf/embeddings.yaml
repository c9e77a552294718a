# ./spark-submit.sh jobs/infer.py --config conf/embeddings.yaml --input ./reviews --output ./reviews_embedded
model: sentence-transformers/all-MiniLM-L6-v2
column: text
output_column: vector
normalize: true
