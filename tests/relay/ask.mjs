// Reads a list of [program, base URL, prompt, parameters], and writes each one's text, or null if it threw.
import { text } from "node:stream/consumers";
import Anthropic from "@anthropic-ai/sdk";
import { GoogleGenAI } from "@google/genai";
import OpenAI from "openai";

const turns = (content) => [{ role: "user", content }];
const openai = (url) => new OpenAI({ baseURL: `${url}/v1`, apiKey: "k", maxRetries: 0 });

const programs = {
  chat: (url, prompt, params) =>
    openai(url).chat.completions.stream({ model: "m", messages: turns(prompt), ...params }).finalContent(),
  async responses(url, prompt, params) {
    const stream = openai(url).responses.stream({ model: "m", input: prompt, ...params });
    let deltas = "";
    stream.on("response.output_text.delta", (event) => (deltas += event.delta));
    const final = (await stream.finalResponse()).output_text;
    return final === deltas ? final : deltas + final;
  },
  messages: (url, prompt, params) =>
    new Anthropic({ baseURL: url, apiKey: "k", maxRetries: 0 }).messages
      .stream({ model: "m", max_tokens: 99, messages: turns(prompt), ...params })
      .finalText(),
  async gemini(url, prompt, config) {
    const sdk = new GoogleGenAI({ apiKey: "k", vertexai: false, httpOptions: { baseUrl: url } });
    let answer = "";
    for await (const chunk of await sdk.models.generateContentStream({ model: "m", contents: prompt, config }))
      answer += chunk.text ?? "";
    return answer;
  },
};

const jobs = JSON.parse(await text(process.stdin));
const texts = await Promise.all(jobs.map(([name, ...rest]) => programs[name](...rest).catch(() => null)));
process.stdout.write(JSON.stringify(texts), () => process.exit());
