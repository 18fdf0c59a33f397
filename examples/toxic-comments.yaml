# Jigsaw multilingual toxic comments: the reference LSTM on multilingual WordPiece tokens.
# Run:      scanshard run examples/toxic-comments.yaml
# Data:     examples/data/jigsaw is the competition's folder, as downloaded.
# Hardware: 8 TPU cores.
# Expect:   not yet run on the full data. docs/performance.md has bilstm-small's AUC on the validation table.
name: toxic-comments
convert: {kind: text, source: data/jigsaw, max_tokens: 256}
train: {model: bilstm, epochs: 2}
