description: A whole backend class that gives only logits
_target_: logits_only.LogitsOnly
