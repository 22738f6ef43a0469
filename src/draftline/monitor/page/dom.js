// Changes the page in place. Data from the run is always inserted as text, never as markup.

export function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** Gives `parent` these children. Nodes that have not changed are kept, so that the reader's selection stays. */
export function update(parent, ...children) {
  const fresh = document.createDocumentFragment();
  fresh.append(...children);
  const [olds, news] = [[...parent.childNodes], [...fresh.childNodes]];
  olds.slice(news.length).forEach((old) => old.remove());
  news.forEach((node, index) => {
    const old = olds[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (node instanceof Element && old.cloneNode().isEqualNode(node.cloneNode())) update(old, ...node.childNodes);
    else old.replaceWith(node);
  });
}
