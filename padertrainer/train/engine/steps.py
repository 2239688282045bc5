"""The methods of the Trainer that compute, and that subclasses override."""

from collections.abc import Callable
from typing import Any

import torch

from padertrainer.data.batch import example_to_device
from padertrainer.train.compute.review import split_review
from padertrainer.train.compute.timer import ContextTimerDict
from padertrainer.train.faults import error_state
from padertrainer.train.faults.guard import Guard
from padertrainer.train.optimizer import by_name


class Steps:
    """The loop calls these through the instance.

    Autocast, the parallel wrapper and loss scaling lie outside, so an override gets them too.
    """

    model: Any
    optimizer: Any
    loss_weights: Any
    stage: str | None
    train_timer: ContextTimerDict
    validate_timer: ContextTimerDict
    _run: Any

    @property
    def _reads_now(self) -> bool:
        return self._run is None or self._run.late is None or self.stage != 'train'

    def step(self, model: Any, example: Any, timer: Any, device: Any) -> tuple[Any, Any, Any, Any]:
        """Return `(loss, example, model_output, review)`. An error saves what exists by then."""
        known = {'example': example}
        try:
            with timer['time_per_to_device']:
                example = known['example'] = self._example_to_device(model, example, device)
            with timer['time_per_forward']:
                output = known['model_out'] = model(example)
            with timer['time_per_review']:
                review = known['review'] = model.review(example, output)
                loss, review = self._review_to_loss_and_summary(review)
        except Exception as error:
            error_state.reraise(self, error, known)
        return loss, example, output, review

    def _example_to_device(self, model: Any, example: Any, device: Any) -> Any:
        return getattr(model, 'example_to_device', example_to_device)(example, device)

    def _review_to_loss_and_summary(self, review: Any) -> tuple[Any, dict[str, Any]]:
        needs_loss = self.stage == 'train' or not hasattr(self.model, 'manual_step')
        return split_review(review, self.loss_weights, self._reads_now, needs_loss)

    def train_step(self, model: Any, example: Any, device: Any) -> tuple[Any, Any, Any, Any]:
        """Called for each training example; returns what `step` does."""
        return self.step(model, example, self.train_timer, device)

    def validation_step(self, model: Any, example: Any, device: Any) -> tuple[Any, Any, Any]:
        """Called for each validation or test example; returns `(example, model_output, review)`."""
        return self.step(model, example, self.validate_timer, device)[1:]

    def backward(self, loss: torch.Tensor) -> None:
        """Called with each training example's unscaled loss; `manual_step` calls it itself."""
        loss.backward()

    def optimizer_step(self) -> dict[str, Any]:
        """Called once per update: clip, step and zero the gradients; returns what to log."""
        summary = self._with_rates(self.clip_grad({}))
        for optimizer in by_name(self.optimizer).values():
            optimizer.step()
        if self._run is not None:
            self._run.update.before_zero_grad()
        self.optimizer_zero_grad()
        return summary

    def _with_rates(self, summary: dict[str, Any]) -> dict[str, Any]:
        scalars = summary.setdefault('scalars', {})
        for name, optimizer in by_name(self.optimizer).items():
            prefix = 'lr' if name is None else f'lr/{name}'
            for index, group in enumerate(optimizer.optimizer.param_groups):
                scalars[f'{prefix}/param_group_{index}'] = group['lr']
        return summary

    def clip_grad(self, summary: dict[str, Any]) -> dict[str, Any]:
        """Clip the gradients, and add their norms to `summary`. Raises if one is not finite."""
        scalars = summary.setdefault('scalars', {})
        histograms = summary.setdefault('histograms', {})
        guard = Guard(self) if self._run is None else self._run.guard
        for name, optimizer in by_name(self.optimizer).items():
            key = 'grad_norm' if name is None else f'{name}_grad_norm'
            scalars[key] = histograms[f'{key}_'] = norm = optimizer.clip_grad()
            guard.check_norm(norm, summary)
        return summary

    def optimizer_zero_grad(self) -> None:
        """Drop the gradients of all optimizers."""
        if self._run is not None and self._run.started:
            self._run.update.before_zero_grad()
        for optimizer in by_name(self.optimizer).values():
            optimizer.zero_grad()

    def apply_gradients(
        self, name: str | None = None, closure: Callable[[], Any] | None = None
    ) -> None:
        """In `manual_step`: clip, step and zero the optimizer `name`, or all of them.

        A `closure` computes the loss, calls `backward` and returns the loss, as LBFGS needs it.
        """
        if self._run is None or not hasattr(self.model, 'manual_step'):
            raise RuntimeError("Call apply_gradients in a model's manual_step(trainer, example).")
        self._run.update.apply_gradients(name, closure)
