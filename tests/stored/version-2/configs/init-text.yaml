# Run with: scanshard run init-text.yaml
# Each option is a flag of `scanshard convert`, `train` or `predict`; see their --help.
name: text
output: "runs/text"  # gets dataset/, model/ and predictions/
convert:
  kind: text
  source: "sources/text"
  label_column: "toxic"  # of: id, comment_text, toxic
  tokenizer: fit  # remove this to download the multilingual vocabulary
  validation: 0.2  # held out by patient, donor or group
train:
  model: bilstm-small
  epochs: 3
predict:
  split: validation  # one of train, validation, test and all
