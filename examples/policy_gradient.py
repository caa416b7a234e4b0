"""Teaches a model to answer in digits, by REINFORCE. PyTorch takes the gradients; optimum-tpu samples and scores."""

import torch
import transformers

import optimum_tpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["How many legs has a spider?", "How many days has a week?"]
SAMPLES = 4  # for each question
NEW_TOKENS = 12
STEPS = 3

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
policy = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.Adam(policy.parameters(), lr=2e-5)
sampler = optimum_tpu.AutoModelForCausalLM.from_model(policy, max_total_tokens=128, max_batch_size=8)

chats = [[{"role": "user", "content": question}] for question in QUESTIONS for _ in range(SAMPLES)]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
prompt_length = prompts["input_ids"].shape[1]


def logprobs_of_replies(model, ids, mask):
    """Returns `[rows, new tokens]`, with zeros after a reply's end."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    columns = ids.shape[1] - prompt_length + 1
    logits = model(ids, mask, position_ids=positions, logits_to_keep=columns).logits[:, :-1]
    chosen = logits.log_softmax(2).gather(2, ids[:, prompt_length:, None])[..., 0]
    return chosen * mask[:, prompt_length:]


torch.manual_seed(0)
for step in range(STEPS):
    ids = sampler.generate(**prompts, max_new_tokens=NEW_TOKENS, do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
    replies = ids[:, prompt_length:]
    is_eos = (replies == tokenizer.eos_token_id).int()
    mask = torch.cat([prompts["attention_mask"], is_eos.cumsum(1) == is_eos], 1)  # up to the first EOS, and with it

    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    rewards = torch.tensor([float(any(map(str.isdigit, text))) for text in texts]).view(-1, SAMPLES)
    advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)

    sampled = logprobs_of_replies(sampler, ids, mask)
    trained = logprobs_of_replies(policy, ids, mask)
    difference = (trained - sampled).abs().max().item()
    # The ratio corrects for what the two round differently. In float32 it is 1.
    loss = -(advantages * (trained - sampled).exp()).sum() / mask[:, prompt_length:].sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    sampler.update_weights(policy)

    moved = (logprobs_of_replies(sampler, ids, mask) - sampled).abs().max().item()
    print(f"step {step}: reward {rewards.mean():.2f}, logprobs differ by {difference:.1e}, then move by {moved:.1e}")
