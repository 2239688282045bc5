"""Fine-tune whisper-tiny with LoRA on <digit>_<speaker>_<take>.wav. Run it again to resume."""

import argparse
from pathlib import Path

import paderbox as pb
import peft
import torch
import transformers
from scipy.signal import resample_poly

import padertrainer as pt
from padertrainer import cli
from padertrainer.train.hooks import LRSchedulerHook

NAME, RATE = 'openai/whisper-tiny', 16000
WORDS = ['zero', 'one', 'two', 'three', 'four', 'five', 'six', 'seven', 'eight', 'nine']
processor = transformers.WhisperProcessor.from_pretrained(NAME, language='en', task='transcribe')


def word_errors(reference, hypothesis):
    """Substitutions, insertions and deletions, after Whisper's own normalisation."""
    wanted, given = (processor.tokenizer.normalize(x).split() for x in (reference, hypothesis))
    row = list(range(len(given) + 1))
    for word in wanted:
        above, row = row, [row[0] + 1]
        for index, other in enumerate(given):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
    return row[-1], len(wanted)


class Recogniser(pt.Model):
    """Whisper pads all to 30 s. With fewer `seconds` it is much faster, and learns to cope."""

    def __init__(self, seconds=30.0, lora=None):
        super().__init__()
        self.whisper = transformers.WhisperForConditionalGeneration.from_pretrained(NAME).train()
        positions = self.whisper.config.max_source_positions = round(50 * seconds)
        encoder = self.whisper.model.encoder
        first = encoder.embed_positions.weight[:positions].clone()
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(first)
        if lora:
            peft.inject_adapter_in_model(lora, self.whisper)

    def forward(self, batch):
        return self.whisper(input_features=batch['features'], labels=batch['labels'])

    def review(self, batch, output):
        review = {'loss': output.loss, 'weight': (batch['labels'] >= 0).sum()}
        if not self.training:
            tokens = self.whisper.generate(batch['features'], language='en', max_length=12)
            heard = processor.batch_decode(tokens, skip_special_tokens=True)
            review['buffers'] = {'errors': list(map(word_errors, batch['text'], heard))}
        return review

    def modify_summary(self, summary):
        if counts := sum(summary['buffers'].pop('errors', []), []):
            errors, words = map(sum, zip(*counts, strict=True))
            summary['scalars']['wer'] = errors / words
        return super().modify_summary(summary)


def batches(folder, takes, seconds):
    def collate(paths):
        signals = []
        for path in paths:
            signal, rate = pb.io.load_audio(path, return_sample_rate=True)
            signals.append(resample_poly(signal, RATE, rate))
        size = {'sampling_rate': RATE, 'max_length': round(seconds * RATE)}
        features = processor.feature_extractor(signals, **size, return_tensors='pt')
        text = [f' {WORDS[int(path.name[0])]}' for path in paths]
        tokens = processor.tokenizer(text, padding=True, return_tensors='pt')
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]
        return {'features': features.input_features, 'labels': labels, 'text': text}

    paths = [x for x in sorted(folder.rglob('?_*_*.wav')) if int(x.stem.split('_')[-1]) in takes]
    if not paths:
        raise SystemExit(f'{folder} holds no <digit>_<speaker>_<take>.wav with a take in {takes}.')
    return pt.data.Loader(paths, 16, collate_fn=collate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('recordings', type=Path)
    parser.add_argument('--storage-dir', type=Path, default='runs/whisper')
    parser.add_argument('--updates', type=int, help='default: one epoch')
    options = parser.parse_args()
    folder, run, seconds = options.recordings, options.storage_dir, 1.6
    transformers.logging.set_verbosity_error()
    pt.seed_everything(0)

    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=['q_proj', 'v_proj', 'fc1', 'fc2'])
    groups = [{'params': '*lora_B*', 'lr': 4e-3}, {'params': '*.decoder.*', 'weight_decay': 0}]
    trainer = pt.Trainer(
        Recogniser(seconds, lora),
        run,
        pt.optimizer.AdamW(lr=1e-3, gradient_clipping=1, groups=groups),
        stop_trigger=(options.updates, 'iteration') if options.updates else (1, 'epoch'),
        summary_trigger=(10, 'iteration'),
        checkpoint_trigger=(25, 'iteration'),
        save_frozen=False,
    )
    # Recordings 0-4 of each speaker and digit are FSDD's test set, so do not train on them.
    train = batches(folder, range(10, 1000), seconds)
    updates = trainer.planned_updates(train)
    schedule = transformers.get_cosine_schedule_with_warmup(
        trainer.optimizer.optimizer, updates // 10, updates
    )
    trainer.register_hook(LRSchedulerHook(schedule, (1, 'iteration')))
    trainer.register_validation_hook(
        batches(folder, range(5, 8), seconds), 'wer', max_checkpoints=3
    )
    trainer.train(train, resume='auto')

    tuned = trainer.test(batches(folder, range(5), seconds), checkpoint='average')
    untuned = pt.Trainer(Recogniser(), run, pt.optimizer.SGD()).test(batches(folder, range(5), 30))
    if trainer.rank == 0:
        print(f'Word error rate: untuned {untuned["wer"]:.1%}, tuned {tuned["wer"]:.1%}')
        output = run / 'adapter/adapter_model.safetensors'
        choice = ['--module', 'whisper', '--checkpoint', 'average']
        cli.main(['export', str(run), '-o', str(output), *choice])
        lora.save_pretrained(output.parent)

        # From here on, only transformers and peft are needed.
        whisper = peft.PeftModel.from_pretrained(Recogniser(seconds).whisper, output.parent).eval()
        batch = next(iter(batches(folder, range(5), seconds)))
        tokens = whisper.generate(input_features=batch['features'], language='en', max_length=12)
        heard = processor.batch_decode(tokens, skip_special_tokens=True)
        print(f'The exported adapter hears {heard[:4]} for {batch["text"][:4]}.')


if __name__ == '__main__':
    main()
