"""A fault that is planted inside TRL."""


def raise_beta():
    """Its DPO loss takes a beta that is a tenth above the configured one."""
    from trl import DPOTrainer

    original = DPOTrainer._compute_loss

    def compute_loss(trainer, *arguments, **options):
        beta = trainer.beta
        trainer.beta = 1.1 * beta
        try:
            return original(trainer, *arguments, **options)
        finally:
            trainer.beta = beta

    DPOTrainer._compute_loss = compute_loss
