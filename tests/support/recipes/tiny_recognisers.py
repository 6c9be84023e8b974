"""Tiny random models of transformers' own classes, saved as the Hub holds them."""

import json

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
CONVOLUTIONS = {"conv_dim": (8, 8, 8), "conv_kernel": (20, 8, 4), "conv_stride": (10, 8, 4)}
POSITIONS = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONB'"]


def save_ctc(folder, model_type="wav2vec2", head=True):
    torch.manual_seed(0)
    folder.mkdir()
    takes_samples = model_type != "wav2vec2-bert"
    sizes = LAYERS | (CONVOLUTIONS | POSITIONS if takes_samples else {"output_hidden_size": 16})
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(TOKENS), **sizes)
    (transformers.AutoModelForCTC if head else transformers.AutoModel).from_config(config).save_pretrained(folder)
    extractor = transformers.Wav2Vec2FeatureExtractor if takes_samples else transformers.SeamlessM4TFeatureExtractor
    extractor().save_pretrained(folder)
    if head:
        (folder / "vocab.json").write_text(json.dumps({token: row for row, token in enumerate(TOKENS)}))
        transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    return folder


def save_whisper(folder):
    """Its tokens are bytes, its languages English and French, and its window 3 s."""
    torch.manual_seed(0)
    tokenizer = transformers.WhisperTokenizer({c: n for n, c in enumerate(sorted(ByteLevel.alphabet()))}, [])
    names = ["endoftext", "startoftranscript", "en", "fr", "translate", "transcribe", "notimestamps"]
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in names]})
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in names}
    special = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], ids["endoftext"])
    special |= {"decoder_start_token_id": ids["startoftranscript"]}
    sizes = {
        f"{part}_{key}": size
        for part in ("encoder", "decoder")
        for key, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
    }
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer), d_model=32, max_source_positions=150, max_target_positions=24, **sizes, **special
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": ids[name] for name in ("en", "fr")},
        task_to_id={name: ids[name] for name in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=tokenizer.encode("a#", add_special_tokens=False),
        max_length=24,
        **special,
    )
    model.save_pretrained(folder)
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=3), tokenizer).save_pretrained(
        folder
    )
    return folder
