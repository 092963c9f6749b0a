"""From files to rows, from rows to tokens and a mask, and from those to batches.

It knows the tokenizer, and neither the model nor the loss.
"""
