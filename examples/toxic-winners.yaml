# Jigsaw as its winner began: XLM-RoBERTa large, fine-tuned. Their translations, pseudo-labels and blend are left out.
# Run:      scanshard run examples/toxic-winners.yaml
# Data:     examples/data/jigsaw is the competition's folder, as downloaded.
# Hardware: 8 TPU cores with at least 16 GiB each; `scanshard doctor` says whether it fits.
# Measured: never on the full data, nor with this model. docs/performance.md has its AUC with a small one, on a CPU.
name: toxic-winners
convert: {kind: text, source: data/jigsaw, max_tokens: 192}
train: {model: hf://FacebookAI/xlm-roberta-large, epochs: 2, batch_size: 64, weight_decay: 0.01, warm_up: 0.1}
