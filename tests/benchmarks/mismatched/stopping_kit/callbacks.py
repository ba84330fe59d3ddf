class EarlyStopping:
    def __init__(self, patience):
        self.patience = patience
        self.best_score = float("inf")
        self.wait_count = 0

    def on_epoch_end(self, trainer, metrics):
        if metrics["val_loss"] < self.best_score:
            self.best_score = metrics["val_loss"]
            self.wait_count = 0
            return
        self.wait_count += 1
        if self.wait_count >= self.patience:
            trainer.control.should_stop = True
