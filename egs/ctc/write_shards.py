"""Write the strings of digits as tar shards: two training sets, a validation and a test set."""

import argparse
import io
import json
import random
import tarfile
from pathlib import Path

import data
import soundfile

ITEMS_PER_SHARD = 100


def write(items, folder):
    folder.mkdir(parents=True, exist_ok=True)
    random.Random(0).shuffle(items)
    for number, first in enumerate(range(0, len(items), ITEMS_PER_SHARD)):
        with tarfile.open(folder / f'{number:04}.tar', 'w') as archive:
            for item in items[first : first + ITEMS_PER_SHARD]:
                soundfile.write(audio := io.BytesIO(), item['audio'], data.RATE, format='flac')
                for suffix, content in ('flac', audio.getvalue()), ('txt', item['text'].encode()):
                    member = tarfile.TarInfo(f'{item["id"]}.{suffix}')
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    seconds = dict(zip((item['id'] for item in items), data.seconds_of(items), strict=True))
    (folder / 'seconds.json').write_text(json.dumps(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('recordings', type=Path, help='the folder of WAV files')
    parser.add_argument('shards', type=Path, help='the folder to write')
    options = parser.parse_args()
    train = data.strings(options.recordings, 'train')
    write([item for item in train if len(item['text']) <= 2], options.shards / 'short')
    write([item for item in train if len(item['text']) > 2], options.shards / 'long')
    for part in 'validation', 'test':
        write(data.strings(options.recordings, part), options.shards / part)


if __name__ == '__main__':
    main()
