"""From a conversation to text by the model's chat template, and the spans of its targets.

A template is a program that we did not write, so all that is known of it is learned by running it.
"""
