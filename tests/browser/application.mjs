// What an application does with a folder through Transformers.js, in Node or in a page.
const TEXTS = [
  "The capital of France is",
  "Once upon a time, in a small village by the sea, there lived an old fisherman who went out " +
    "every morning before the sun rose, and one day he pulled up his net and found in it a",
];
const NEW_TOKENS = 6;

export async function use(library, { root, name, subfolder, generates, device, texts }) {
  const { env, AutoModel, AutoModelForCausalLM, AutoTokenizer, mean_pooling } = library;
  Object.assign(env, { localModelPath: root, allowLocalModels: true, allowRemoteModels: false });
  Object.assign(env, { useBrowserCache: false, useWasmCache: false });
  try {
    const tokenizer = await AutoTokenizer.from_pretrained(name);
    if (generates) tokenizer.padding_side = "left";
    const inputs = tokenizer(TEXTS.slice(-texts), { padding: true });
    const kind = generates ? AutoModelForCausalLM : AutoModel;
    const model = await kind.from_pretrained(name, { subfolder, device, dtype: "fp32" });
    const result = generates
      ? await model.generate({ ...inputs, max_new_tokens: NEW_TOKENS, do_sample: false })
      : mean_pooling((await model(inputs)).last_hidden_state, inputs.attention_mask);
    return { values: result.tolist().map((row) => row.map(Number)) };
  } catch (error) {
    return { error: String(error) };
  }
}
