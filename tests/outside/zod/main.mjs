// node main.mjs FOLDER PACKAGE, where FOLDER has the package in its node_modules.
// Prints a line with each type's JSON Schema. Then, for each line [type, answer] that it reads, prints zod's issues.

import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { stricterThanTheirSchemas, types } from "./types.mjs";

const [folder, name] = process.argv.slice(2);
const { z } = createRequire(`${folder}/`)(name);
// One release is converted as the AI SDK and MCP servers do it, and the other with zod's defaults.
const options = name === "zod" ? {} : { target: "draft-7", io: "input" };
const stricter = stricterThanTheirSchemas(z);

const objects = {};
for (const [type, make] of Object.entries({ ...types(z), ...stricter })) {
  try {
    objects[type] = z.object({ value: make() });
  } catch (error) {
    if (!/z\.\w+ is not a function/.test(error.message)) throw error;
  }
}
const schemas = Object.entries(objects).map(([type, object]) => [type, z.toJSONSchema(object, options)]);
console.log(JSON.stringify(Object.fromEntries(schemas)));

for await (const line of createInterface({ input: process.stdin })) {
  const [type, answer] = JSON.parse(line);
  console.log(JSON.stringify(type in stricter ? [] : (objects[type].safeParse(JSON.parse(answer)).error?.issues ?? [])));
}
