"""`llmuxctl tune`: makes a LoRA adapter from examples, on a PC."""
