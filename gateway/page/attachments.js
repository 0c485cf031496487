// The files of a message: which are taken, how they look, and how they are sent.

import { element } from "./page.js";
import { newId } from "./store.js";

/** In base64 this nearly fills the 128 MiB of a request. */
const LARGEST_MIB = 95;

/** By the name of its modality in `/props`. */
const KINDS = {
  vision: { name: "image", accept: "image/*,.heic,.heif", part: ({ url }) => ({ type: "image_url", image_url: { url } }) },
  video: { name: "video", accept: "video/*,.mkv", part: ({ url }) => ({ type: "video_url", video_url: { url } }) },
  pdf: { name: "PDF", accept: ".pdf", part: ({ name, url }) => ({ type: "file", file: { filename: name, file_data: url } }) },
};

/** As on the server, a file's first bytes decide its format. `shown` are those that every browser can draw. */
const FORMATS = [
  { kind: "vision", type: "image/png", start: /^\x89PNG/, shown: true },
  { kind: "vision", type: "image/jpeg", start: /^\xff\xd8\xff/, shown: true },
  { kind: "vision", type: "image/gif", start: /^GIF8/, shown: true },
  { kind: "vision", type: "image/webp", start: /^RIFF.{4}WEBP/s, shown: true },
  { kind: "vision", type: "image/bmp", start: /^BM.{4}\0{4}/s, shown: true },
  { kind: "vision", type: "image/avif", start: /^.{4}ftypavi[fs]/s, shown: true },
  { kind: "vision", type: "image/heic", start: /^.{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1)/s },
  { kind: "vision", type: "image/tiff", start: /^(II[*+]\0|MM\0[*+])/ },
  { kind: "video", type: "video/mp4", start: /^.{4}(ftyp(?!M4A)|moov|mdat)/s },
  { kind: "video", type: "video/webm", start: /^\x1a\x45\xdf\xa3/ },
  { kind: "pdf", type: "application/pdf", start: /^%PDF-/ },
];

/** What a model takes, or anything if that is not known. */
const taken = (modalities) => Object.keys(KINDS).filter((kind) => modalities?.[kind] ?? !modalities);

export const accept = (modalities) => taken(modalities).map((kind) => KINDS[kind].accept).join();

export function inWords(modalities) {
  const names = taken(modalities).map((kind) => `${KINDS[kind].name}s`);
  return new Intl.ListFormat("en-GB").format(names) || "no files";
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), {
      onload: () => resolve(reader.result),
      onerror: () => reject(reader.error),
    });
    reader.readAsDataURL(blob);
  });
}

/** The attachment that `file` makes. Otherwise it throws why there is none. */
export async function read(file, modalities) {
  const refuse = (reason) => Promise.reject(new Error(`${file.name} ${reason}.`));
  const unreadable = () => refuse("cannot be read");
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 16).arrayBuffer().catch(unreadable)));
  const { kind, type, shown } = FORMATS.find((format) => format.start.test(start)) ?? {};
  if (!taken(modalities).includes(kind)) return refuse(`cannot be attached: the model takes ${inWords(modalities)}`);
  if (file.size > LARGEST_MIB * 2 ** 20) return refuse(`is larger than ${LARGEST_MIB} MiB`);
  const url = await dataUrl(file.slice(0, file.size, type)).catch(unreadable);
  const loads = (resolve) =>
    Object.assign(new Image(), { onload: () => resolve(true), onerror: () => resolve(false), src: url });
  if (shown && !(await new Promise(loads))) return refuse("is a damaged image");
  return { id: newId(), name: file.name, kind, shown, url };
}

export function thumbnail({ name, url, shown }) {
  return shown ? Object.assign(new Image(), { src: url, alt: name }) : element("span", "file", name);
}

export const part = (attachment) => KINDS[attachment.kind].part(attachment);
