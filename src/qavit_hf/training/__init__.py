"""Fine-tuning on one task or a mix, on top of the transformers Trainer."""
