"""The modules of transformers that use a linear layer's `weight` instead of only calling it.

Glowplug's `Linear` has no `weight`, so such a layer must stay an `nn.Linear`. If a class is missing
here, its model converts, and raises `AttributeError` when it reads the weight. Add it to the table.
"""

from torch import nn

# For a class, the attribute names of the linear layers within it, at any depth, whose weight it
# uses. The table covers transformers 5.27, and a test compares it with later releases.
WEIGHT_READERS = {
    "AXK2Indexer": ["weights_proj"],
    "BambaMixer": ["out_proj"],
    "BloomAttention": ["dense"],
    "BloomMLP": ["dense_4h_to_h"],
    "BridgeTowerMLMHead": ["decoder"],
    "ConditionalDetrMHAttentionMap": ["k_proj"],
    "Cosmos3EdgeVisionEmbeddings": ["patch_embedding"],
    "DabDetrMHAttentionMap": ["k_linear"],
    "DeepseekV32Indexer": ["weights_proj"],
    "DetrMHAttentionMap": ["k_proj"],
    "DisentangledSelfAttention": ["in_proj"],
    "Dots3NoteTextIndexer": ["weights_proj"],
    "ErgoDecoderLayer": ["o_proj"],
    "Ernie4_5_VLMoePatchEmbed": ["proj"],
    "EsmContactPredictionHead": ["regression"],
    "EsmFold2AtomEncoder": ["atom_linear"],
    "EsmFold2ConfidenceHead": ["pae_head"],
    "EsmFold2DiffusionConditioning": ["noise_proj", "pair_proj"],
    "EsmFold2DiffusionModule": ["coords_linear"],
    "EsmFold2InputEmbedder": ["token_bonds"],
    "EsmFold2LanguageModelEncoder": ["pair_proj"],
    "EsmFold2Model": ["distogram_head"],
    "EsmFold2MSAEncoder": ["embed"],
    "EsmFold2RelativePositionEncoding": ["embed"],
    "EsmFoldSelfAttention": ["g_proj"],
    "FalconH1Mixer": ["out_proj"],
    "FalconMambaMixer": ["dt_proj"],
    "FlavaMaskedPredictionHead": ["decoder"],
    "Gemma3nTextAltUp": ["correction_coefs", "prediction_coefs"],
    "Gemma4UnifiedMultimodalEmbedder": ["embedding_projection"],
    "Gemma4UnifiedVisionEmbedder": ["patch_dense"],
    "Gemma4VisionPatchEmbedder": ["input_proj"],
    "Glm5NextTextIndexer": ["weights_proj"],
    "GlmMoeDsaIndexer": ["weights_proj"],
    "GPTNeoFlashAttention2": ["q_proj"],
    "GradiumPhononTTSModel": ["audio_latent_proj", "audio_prompt_proj"],
    "GraniteMoeHybridMambaLayer": ["out_proj"],
    "GraniteSpeech5Encoder": ["input_linear"],
    "HunYuanMoEV1Gate": ["wg"],
    "HYV4Indexer": ["weights_proj"],
    "HYV4VLIndexer": ["weights_proj"],
    "Inkling2LoopMessageGate": ["down_proj"],
    "InklingVisionModel": ["projection"],
    "JambaMambaMixer": ["dt_proj"],
    "Kosmos2_5VisionMlp": ["wo"],
    "LayoutLMv2Encoder": ["rel_pos_bias", "rel_pos_x_bias", "rel_pos_y_bias"],
    "LiquidCodecDecoderModel": ["quantizer_out_proj"],
    "LongcatFlashTopkRouter": ["classifier"],
    "LongT5DenseActDense": ["wo"],
    "LSHSelfAttention": ["query_key", "value"],
    "Mamba2Mixer": ["out_proj"],
    "MambaMixer": ["dt_proj", "out_proj", "x_proj"],
    "MaskFormerDetrMHAttentionMap": ["k_proj"],
    "MiniCPMOcrViTWindowAttentionMerger": ["linear_1", "linear_2"],
    "MiniCPMV4_6ViTWindowAttentionMerger": ["linear_1", "linear_2"],
    "MiniCPMV4_7ViTWindowAttentionMerger": ["linear_1", "linear_2"],
    "MistralLarge4TextIndexer": ["weights_proj"],
    "MobileBertLMPredictionHead": ["decoder", "dense"],
    "Molmo3PatchPositionEmbedding": ["proj"],
    "MT5DenseActDense": ["wo"],
    "MT5DenseGatedActDense": ["wo"],
    "MuseGlimmerVisionPatchEmbedder": ["patch_embedding"],
    "MuseSparkVisionPatchEmbedder": ["patch_embedding"],
    "NemotronHMamba2Mixer": ["out_proj"],
    "NeoMMEMultiVectorHead": ["proj"],
    "NllbMoeDenseActDense": ["fc2"],
    "Pix2StructTextDenseGatedActDense": ["wo"],
    "Pix2StructVisionMlp": ["wo"],
    "PocketTTSModel": ["audio_latent_proj", "audio_prompt_proj"],
    "Pop2PianoDenseActDense": ["wo"],
    "Pop2PianoDenseGatedActDense": ["wo"],
    "Qwen2VisionTransformerPretrainedModel": ["fc2"],
    "RwkvModel": ["output", "value"],
    "SeamlessM4TFeedForwardNetwork": ["fc2"],
    "SeamlessM4Tv2FeedForwardNetwork": ["fc2"],
    "Siglip2VisionEmbeddings": ["patch_embedding"],
    "SwitchTransformersDenseActDense": ["wo"],
    "T5DenseActDense": ["wo"],
    "T5DenseGatedActDense": ["wo"],
    "TDNNLayer": ["kernel"],
    "TimesFm2_5ResidualBlock": ["input_layer"],
    "UdopDenseActDense": ["wo"],
    "UdopDenseGatedActDense": ["wo"],
    "UMT5DenseActDense": ["wo"],
    "UMT5DenseGatedActDense": ["wo"],
    "WavLMAttention": ["k_proj", "out_proj", "q_proj", "v_proj"],
    "Zamba2MambaMixer": ["out_proj"],
}


def find_weight_reader(model: nn.Module, path: str) -> nn.Module | None:
    """Return the outermost submodule of `model` that uses the weight of the layer at `path`."""
    *parent_names, layer_name = path.split(".")
    parent = model
    for name in parent_names:
        parent = parent.get_submodule(name)
        if _reads_weight(parent, layer_name) or _ties_weight(parent, layer_name):
            return parent
    return None


def _reads_weight(module: nn.Module, layer_name: str) -> bool:
    # A subclass inherits the code that reads the weight.
    classes = type(module).__mro__
    return any(layer_name in WEIGHT_READERS.get(cls.__name__, ()) for cls in classes)


def _ties_weight(module: nn.Module, layer_name: str) -> bool:
    """Whether `module` is a model within the model, which ties that weight to another."""
    tied_names = getattr(type(module), "_tied_weights_keys", None) or ()
    return any(f".{name}".endswith(f".{layer_name}.weight") for name in tied_names)
