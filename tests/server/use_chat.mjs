// The class behind `useChat`, driven by lines on standard input. It prints its state after each change.
import { createInterface } from "node:readline";

const [name, api, headers] = process.argv.slice(2);
const { AbstractChat, DefaultChatTransport } = await import(name);

function load(messages) {
  const report = () => console.log(JSON.stringify({ ...state, error: state.error?.message ?? null }));
  const state = new Proxy(
    {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      popMessage: () => (state.messages = state.messages.slice(0, -1)),
      replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
      snapshot: (thing) => structuredClone(thing),
    },
    {
      set(target, key, value) {
        target[key] = value;
        queueMicrotask(report);
        return true;
      },
    },
  );
  const transport = new DefaultChatTransport({ api, headers: JSON.parse(headers) });
  const onToolCall = () => {
    throw new Error("the client was asked to run a tool");
  };
  return new (class extends AbstractChat {})({ id: "chat", state, transport, onToolCall });
}

let chat = load([]);
for await (const line of createInterface({ input: process.stdin })) {
  const [method, argument] = JSON.parse(line);
  if (method === "reload") {
    await chat.stop();
    chat = load(argument);
    chat.resumeStream();
  } else {
    chat[method](argument ?? undefined);
  }
}
