"""Convert between messages and tokens.

`renderer` applies the chat `template` and the tokenizer. `replies` splits sampled text into reasoning, answer and tool
calls. `turns` keeps an RL episode's tokens across turns, and `sft_layout` lays a conversation out for SFT.
"""
