// Chats, kept in the browser's IndexedDB. Their files lie apart, so that a keystroke does not write them again.

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("sublet", 1);
  request.onupgradeneeded = () => ["chats", "files"].forEach((name) => request.result.createObjectStore(name));
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

/** Carries the id of a chat that another tab has changed. */
export const otherTabs = new BroadcastChannel("sublet");

/** `crypto.randomUUID` is absent on plain HTTP. */
export const newId = () => crypto.getRandomValues(new Uint32Array(3)).join("-");

/** Runs `work` on one store, and gives the result of the request that it returns, once all is written. */
async function transact(name, mode, work) {
  const transaction = (await database).transaction(name, mode);
  const request = work(transaction.objectStore(name));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

const filesOf = (id) => IDBKeyRange.bound([id], [id, []]);
const holders = (chat) => [...chat.turns, chat.draft].filter(({ files }) => files);

/** The latest first. */
export async function list() {
  return (await transact("chats", "readonly", (chats) => chats.getAll())).sort((a, b) => b.updated - a.updated);
}

export async function load(id) {
  const chat = await transact("chats", "readonly", (chats) => chats.get(id));
  if (!chat) return null;
  const files = await transact("files", "readonly", (files) => files.getAll(filesOf(id)));
  for (const holder of holders(chat)) holder.files = holder.files.flatMap((id) => files.filter((it) => it.id === id));
  return chat;
}

export async function save(chat) {
  const missing = new Map(holders(chat).flatMap(({ files }) => files.map((file) => [file.id, file])));
  const slim = (holder) => ({ ...holder, files: holder.files?.map(({ id }) => id) });
  const record = { ...chat, turns: chat.turns.map(slim), draft: slim(chat.draft) };
  await Promise.all([
    transact("files", "readwrite", (files) => {
      files.getAllKeys(filesOf(chat.id)).onsuccess = ({ target }) => {
        for (const key of target.result) if (!missing.delete(key[1])) files.delete(key);
        for (const file of missing.values()) files.put(file, [chat.id, file.id]);
      };
    }),
    transact("chats", "readwrite", (chats) => {
      chats.put(record, chat.id);
      // Without waiting for the page, which may be closing.
      chats.transaction.commit();
    }),
  ]);
  otherTabs.postMessage(chat.id);
}

export async function remove(id) {
  await Promise.all([
    transact("files", "readwrite", (files) => files.delete(filesOf(id))),
    transact("chats", "readwrite", (chats) => chats.delete(id)),
  ]);
  otherTabs.postMessage(id);
}
