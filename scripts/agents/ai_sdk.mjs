// usage: node ai_sdk.mjs MODEL_NAME PROMPT
// A small agent on the AI SDK. It keeps its history in a file, and streams every other turn.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { generateText, jsonSchema, stepCountIs, streamText } from "ai";
import * as models from "./models.mjs";

const [name, content] = process.argv.slice(2);
const messages = existsSync("history.json") ? JSON.parse(readFileSync("history.json")) : [];
const text = { type: "string" };
const tool = (properties, execute) => ({
  description: "Does what its name says.",
  inputSchema: jsonSchema({ type: "object", properties }),
  execute,
});
const tools = {
  read: tool({ path: text }, ({ path }) => readFileSync(path, "utf8")),
  write: tool({ path: text, text }, ({ path, text }) => writeFileSync(path, text) ?? "Written."),
  open_page: tool({ title: text, lines: { type: "integer" } }, ({ title }) => `Line 0 of the page ${title} is short.`),
};
messages.push({ role: "user", content });
const streams = messages.filter(({ role }) => role === "user").length % 2;
const instructions = "Look after the project, and keep your answers short. ".repeat(200);
const settings = { model: models[name], instructions, messages, tools, stopWhen: stepCountIs(50) };
const result = await (streams ? streamText : generateText)(settings);
console.log(await result.text);
writeFileSync("history.json", JSON.stringify([...messages, ...(await result.responseMessages)]));
