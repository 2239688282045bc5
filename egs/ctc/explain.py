"""Show the strings that the model got wrong in one update of a run of `train.py`."""

import data
import torch
from train import build, make_parser


def main():
    parser = make_parser(__doc__)
    parser.add_argument('iteration', type=int, help='as listed by padertrainer spikes')
    options = parser.parse_args()
    train, validation = (data.loader(options.recordings, x) for x in ('train', 'validation'))
    trainer = build(options.storage_dir, options.hours, validation)
    for result in trainer.revisit(train, options.iteration):
        batch, model = result['example'], trainer.model.eval()
        print(f'A batch with the loss {result["loss"]:.3g} and the size {len(batch["id"])}')
        with torch.no_grad():
            heard = model.decode(*model(model.example_to_device(batch, trainer.device)))
        for name, text, hypothesis in zip(batch['id'], batch['text'], heard, strict=True):
            if hypothesis != text:
                print(f'  {name} is labelled {text}, but the model hears {hypothesis}')


if __name__ == '__main__':
    main()
