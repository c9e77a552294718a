# ./spark-submit.sh jobs/infer.py --config conf/tickets.yaml --input ./tickets --output ./tickets_enriched
# The input has the columns id, subject and body.
key: id
template: "{subject}\n{body}"
predictions:
  sentiment:
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  people:
    model: dslim/bert-base-NER
    column: body
    redact: [PER]
  vector:
    model: sentence-transformers/all-MiniLM-L6-v2
