"""The served benchmark times real vLLM with each drafter, with the target's MTP head, and with neither."""
